/* Between a request and the scheduler. */
#include "base/clock.h"
#include "server.h"

static const double patience = 0.05; /* seconds between looks at the client */

QuernStatus need_decoder(Request *r, QuernError *err) {
    if (!server.info.encoder) return QUERN_OK;
    return REFUSE(r, 501, err, "%s: the model runs as an encoder, which writes no text",
                  r->route->path);
}

QuernStatus scheduled(Request *r, QuernStatus status) {
    if (status == QN_ERR_BUSY) r->code = 503;
    return status;
}

QuernStatus await_event(Request *r, Job *job, double seconds, Event *event, Waited *waited,
                        QuernError *err) {
    const double end = qn_seconds() + seconds;
    do {
        TRY(check_wanted(r, err));
        *waited = qn_job_wait(job, patience, event);
    } while (*waited == WAITED_TIMEOUT && qn_seconds() < end);
    if (*waited != WAITED_EVENT || event->finish != FINISH_FAILED) return QUERN_OK;
    *err = *event->error;
    return scheduled(r, err->status);
}
