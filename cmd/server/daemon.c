/* The listening socket and the connections. */
#include "daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"

enum {
    MAX_HEADER_BYTES = 64 << 10,
    SURPLUS_CONNECTIONS = 64, /* so many more are told that the server is full; others are closed */
    SURPLUS_SECONDS = 2,
};

/* libmicrohttpd's own timer would count the time that a route takes. */
void await_client(Client *client, bool waiting) {
    const int seconds = client->surplus ? SURPLUS_SECONDS : client->http->params.timeout;
    client->deadline = waiting ? qn_seconds() + seconds : INFINITY;
}

static Client *add_client(Http *http, struct MHD_Connection *connection) {
    Client *client = calloc(1, sizeof(*client));
    if (!client) return NULL;
    client->http = http;
    client->connection = connection;
    client->socket =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    client->surplus = http->n_clients >= http->params.max_connections;
    http->n_clients += !client->surplus;
    client->unanswered = true;
    await_client(client, true);
    LIST_INSERT_HEAD(&http->clients, client, link);
    return client;
}

static void on_connection(void *arg, struct MHD_Connection *connection, void **context,
                          enum MHD_ConnectionNotificationCode event) {
    Http *http = arg;
    Client *client = *context;
    pthread_mutex_lock(&http->lock);
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        *context = add_client(http, connection);
    } else if (client) {
        http->n_clients -= !client->surplus;
        LIST_REMOVE(client, link);
        free(client);
    }
    pthread_mutex_unlock(&http->lock);
}

/* libmicrohttpd cannot answer a request that is incomplete. */
static void drop_client(Client *client) {
    static const char reply[] =
        "HTTP/1.1 408 Request Timeout\r\nConnection: close\r\n"
        "Content-Type: application/json\r\n\r\n"
        "{\"error\":{\"code\":408,\"message\":\"the request took too long to arrive\","
        "\"type\":\"invalid_request_error\"}}";
    if (atomic_exchange(&client->unanswered, false))
        send(client->socket, reply, strlen(reply), MSG_DONTWAIT | MSG_NOSIGNAL);
    shutdown(client->socket, SHUT_RDWR);
}

int http_patrol(Http *http) {
    const double now = qn_seconds();
    pthread_mutex_lock(&http->lock);
    for (Client *client = LIST_FIRST(&http->clients); client; client = LIST_NEXT(client, link))
        if (now > client->deadline) drop_client(client);
    pthread_mutex_unlock(&http->lock);
    return http->n_requests;
}

static int listen_on(const struct addrinfo *address) {
    const int fd = socket(address->ai_family, SOCK_STREAM, 0);
    if (fd < 0) return -1;
    if (!fcntl(fd, F_SETFD, FD_CLOEXEC) && !fcntl(fd, F_SETFL, O_NONBLOCK) &&
        !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) &&
        !bind(fd, address->ai_addr, address->ai_addrlen) && !listen(fd, SOMAXCONN))
        return fd;
    const int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static QuernStatus describe_socket(Http *http, int fd, QuernError *err) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {.v6 = {0}};
    socklen_t size = sizeof(address);
    char host[INET6_ADDRSTRLEN + 32];
    if (getsockname(fd, &address.any, &size) ||
        getnameinfo(&address.any, size, host, sizeof(host), NULL, 0, NI_NUMERICHOST))
        return FAIL_ERRNO(err, "%s", http->params.host);
    const bool v6 = address.any.sa_family == AF_INET6;
    http->port = ntohs(v6 ? address.v6.sin6_port : address.v4.sin_port);
    http->loopback = v6 ? IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr)
                        : ntohl(address.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    snprintf(http->url, sizeof(http->url), v6 ? "http://[%s]:%d" : "http://%s:%d", host,
             http->port);
    return QUERN_OK;
}

static QuernStatus open_socket(int *fd, const HttpParams *params, QuernError *err) {
    char port[16];
    snprintf(port, sizeof(port), "%d", params->port);
    struct addrinfo *found;
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    const int failure = getaddrinfo(params->host, port, &hints, &found);
    if (failure) return FAIL(err, QUERN_ERR_IO, "%s: %s", params->host, gai_strerror(failure));

    /* Where a name has both kinds of address, every client can reach the IPv4 one. */
    const struct addrinfo *address = found;
    while (address->ai_family != AF_INET && address->ai_next) address = address->ai_next;
    *fd = listen_on(address);
    const bool taken = *fd < 0 && errno == EADDRINUSE;
    const QuernStatus status =
        *fd < 0 ? FAIL_ERRNO(err, "%s, port %s", params->host, port) : QUERN_OK;
    if (taken) qn_error_hint(err, "--port 0 takes a free port");
    freeaddrinfo(found);
    return status;
}

static QuernStatus start_daemon(Http *http, int fd, QuernError *err) {
    TRY(describe_socket(http, fd, err));
    const unsigned flags =
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC;
    const unsigned most = http->params.max_connections + SURPLUS_CONNECTIONS;
    /* clang-format off */
    http->daemon = MHD_start_daemon(flags, 0, NULL, NULL, on_request, http,
                                    MHD_OPTION_LISTEN_SOCKET, fd,
                                    MHD_OPTION_CONNECTION_LIMIT, most,
                                    MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)MAX_HEADER_BYTES,
                                    MHD_OPTION_THREAD_STACK_SIZE, qn_os_thread_stack(),
                                    MHD_OPTION_NOTIFY_CONNECTION, on_connection, http,
                                    MHD_OPTION_NOTIFY_COMPLETED, on_request_end, http,
                                    MHD_OPTION_END);
    /* clang-format on */
    return http->daemon ? QUERN_OK : FAIL_ERRNO(err, "%s", http->url);
}

QuernStatus http_start(Http **result, const HttpParams *params, QuernError *err) {
    Http *http = *result = calloc(1, sizeof(*http));
    if (!http) return FAIL_MEMORY(err);
    http->params = *params;
    pthread_mutex_init(&http->lock, NULL);
    int fd;
    TRY(open_socket(&fd, params, err));
    const QuernStatus status = start_daemon(http, fd, err);
    if (status) close(fd);
    return status;
}

void http_set_phase(Http *http, HttpPhase phase) {
    http->phase = phase;
}

const char *http_url(const Http *http) {
    return http->url;
}

int http_port(const Http *http) {
    return http->port;
}

bool http_is_local(const Http *http) {
    return http->loopback;
}

void http_stop(Http *http) {
    if (!http) return;
    http->phase = HTTP_STOPPING;
    if (http->daemon) MHD_stop_daemon(http->daemon);
    pthread_mutex_destroy(&http->lock);
    free(http);
}
