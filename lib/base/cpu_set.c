#include "base/cpu_set.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

static const char HEX_DIGITS[] = "0123456789abcdef";

static QuernStatus past_the_last(const char *text, QuernError *err) {
    return FAIL(err, QUERN_ERR_ARGUMENT, "'%.300s' goes past CPU %d", text, MAX_CPUS - 1);
}

QuernStatus qn_add_cpu_mask(CpuSet *set, const char *mask, QuernError *err) {
    const char *digits = strncasecmp(mask, "0x", 2) ? mask : mask + 2;
    const size_t length = strlen(digits);
    if (strspn(digits, "0123456789abcdefABCDEF") < length)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.300s' is not a hexadecimal mask", mask);
    for (size_t bit = 0; bit < 4 * length; bit++) {
        const int digit = tolower((unsigned char)digits[length - 1 - bit / 4]);
        if (!((strchr(HEX_DIGITS, digit) - HEX_DIGITS) >> bit % 4 & 1)) continue;
        if (bit >= MAX_CPUS) return past_the_last(mask, err);
        add_cpu(set, (int)bit);
    }
    return QUERN_OK;
}

/* Moves past a number, and gives MAX_CPUS for any that is too large. */
static int read_cpu(const char **text, int absent) {
    if (!isdigit((unsigned char)**text)) return absent;
    int cpu = 0;
    for (; isdigit((unsigned char)**text); ++*text) cpu = MIN(10 * cpu + **text - '0', MAX_CPUS);
    return cpu;
}

QuernStatus qn_add_cpu_list(CpuSet *set, const char *list, QuernError *err) {
    for (const char *at = list;; at++) {
        const char *start = at;
        const int first = read_cpu(&at, 0);
        int last = first;
        if (*at == '-') {
            at++;
            last = read_cpu(&at, MAX_CPUS - 1);
        }
        if (MAX(first, last) >= MAX_CPUS) return past_the_last(list, err);
        if (at == start || last < first || (*at && *at != ','))
            return FAIL(err, QUERN_ERR_ARGUMENT, "'%.300s' is not a range of CPUs, such as 0-7",
                        list);
        for (int cpu = first; cpu <= last; cpu++) add_cpu(set, cpu);
        if (!*at) return QUERN_OK;
    }
}

void qn_write_cpu_mask(char mask[CPU_MASK_SIZE], const CpuSet *set) {
    char *const digits = stpcpy(mask, "0x"), *end = digits;
    for (int cpu = MAX_CPUS - 4; cpu >= 0; cpu -= 4) {
        const int digit = (int)(set->words[cpu / 64] >> cpu % 64 & 15);
        if (digit || end > digits || !cpu) *end++ = HEX_DIGITS[digit];
    }
    *end = '\0';
}
