/* Linked into a copy of quern-speculative, whose fourth new token it spoils for --verify to find.
 */
#include "generate/speculate.h"

typedef QuernStatus Round(Speculator *speculator, Turn *turns, int n_turns, QuernError *err);

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
Round __real_qn_speculate, __wrap_qn_speculate;

QuernStatus __wrap_qn_speculate(Speculator *speculator, Turn *turns, int n_turns, QuernError *err) {
    static int rounds;
    const QuernStatus status = __real_qn_speculate(speculator, turns, n_turns, err);
    if (!status && ++rounds == 3) turns->tokens[turns->n_tokens] ^= 1;
    return status;
}
// NOLINTEND(bugprone-reserved-identifier)
