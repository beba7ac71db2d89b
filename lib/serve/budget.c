#include "serve/budget.h"

static size_t share_of(const Budget *budget) {
    return budget->limit - budget->limit / 4;
}

static QuernStatus charge(Account *a, size_t size) {
    const size_t held = atomic_fetch_add(&a->held, size) + size;
    const size_t used = atomic_fetch_add(&a->budget->used, size) + size;
    const bool within_share = held <= share_of(a->budget);
    if (held <= ALLOWANCE || (within_share && used <= a->budget->limit)) return QUERN_OK;
    qn_account_refund(a, size);
    const QuernStatus refusal = within_share ? QN_ERR_BUSY : QUERN_ERR_ARGUMENT;
    a->refusal = refusal;
    return refusal;
}

QuernStatus qn_account_charge(Account *a, size_t size, QuernError *err) {
    if (!a || !a->budget) return QUERN_OK;
    QuernStatus status = a->refusal;
    if (!status && size) status = charge(a, size);
    if (!status) return QUERN_OK;
    if (status == QN_ERR_BUSY)
        return FAIL(err, QN_ERR_BUSY, "memory: the requests in progress hold all %zu MiB",
                    a->budget->limit >> 20);
    return FAIL(err, QUERN_ERR_ARGUMENT,
                "memory: one request may hold %zu MiB, and this needs more",
                share_of(a->budget) >> 20);
}

void qn_account_refund(Account *a, size_t size) {
    if (!a || !a->budget) return;
    size_t held = a->held;
    while (!atomic_compare_exchange_weak(&a->held, &held, held - MIN(held, size))) continue;
    a->budget->used -= MIN(held, size);
}
