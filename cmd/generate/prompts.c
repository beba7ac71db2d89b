#include "prompts.h"

const Option prompts_options[] = {{0}};
const char prompts_manual[] = "A run takes one prompt.";

bool prompts_wanted(void) {
    return false;
}

int run_prompts(void) {
    return EXIT_USAGE;
}
