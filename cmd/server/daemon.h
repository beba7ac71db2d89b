/* What daemon.c, which keeps the connections, shares with request.c. */
#pragma once

#include <microhttpd.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "http.h"

typedef struct Client {
    Http *http;
    struct MHD_Connection *connection;
    int socket;
    bool surplus;            /* it came when there were enough */
    _Atomic double deadline; /* infinite while the client waits for us */
    atomic_bool unanswered;  /* it is new, or has begun a request */
    LIST_ENTRY(Client) link;
} Client;

struct Http {
    HttpParams params;
    struct MHD_Daemon *daemon;
    char url[256];
    int port;
    bool loopback;
    _Atomic HttpPhase phase;
    atomic_int n_requests;

    pthread_mutex_t lock; /* for these two */
    LIST_HEAD(, Client) clients;
    int n_clients;
};

/* Starts the client's time, or stops it. */
void await_client(Client *client, bool waiting);

enum MHD_Result on_request(void *http, struct MHD_Connection *connection, const char *url,
                           const char *method, const char *version, const char *data, size_t *size,
                           void **request);
void on_request_end(void *http, struct MHD_Connection *connection, void **request,
                    enum MHD_RequestTerminationCode why);
