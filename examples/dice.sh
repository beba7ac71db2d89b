#!/bin/sh
# Writes conversations for docs/finetuning.md: a request to roll dice, and the rolls as JSON.
#
#     examples/dice.sh [COUNT [SEED]] > dice.jsonl
#
# The generator is spelled out, since rand() differs from one awk to the next.
awk -v count="${1:-150}" -v state="${2:-1}" '
function draw(n) {
    state = state * 48271 % 2147483647
    return 1 + state % n
}
BEGIN {
    split("4 6 8", kinds)
    split("Roll Throw Cast", verbs)
    for (line = 0; line < count; line++) {
        n = 1 + draw(4)
        sides = kinds[draw(3)]
        rolls = draw(sides)
        for (i = 1; i < n; i++) rolls = rolls ", " draw(sides)
        printf "{\"messages\": [{\"role\": \"user\", \"content\": \"%s %dd%d\"}, ", verbs[draw(3)], n, sides
        printf "{\"role\": \"assistant\", \"content\": "
        printf "\"{\\\"sides\\\": %d, \\\"rolls\\\": [%s]}\"}]}\n", sides, rolls
    }
}'
