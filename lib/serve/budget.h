/* A bound on the memory that all requests together hold. Any thread may call these functions. */
#pragma once

#include <stdatomic.h>

#include "base/error.h"

/* The server is too busy now; the same request may succeed later. */
#define QN_ERR_BUSY ((QuernStatus)(QUERN_ERR_FULL + 1))

typedef struct Budget {
    size_t limit;
    atomic_size_t used;
} Budget;

/* What one request holds. It gets ALLOWANCE bytes whatever the others hold, and never more than
 * three quarters of the budget. Without a budget it is never refused. */
typedef struct Account {
    Budget *budget;
    atomic_size_t held;
    _Atomic QuernStatus refusal;
} Account;

enum { ALLOWANCE = 512 << 10 };

/* Once it has refused, it always does. `account` may be NULL, here and below. */
QuernStatus qn_account_charge(Account *account, size_t size, QuernError *err);

/* Gives back up to `size` bytes. */
void qn_account_refund(Account *account, size_t size);
