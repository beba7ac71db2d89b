/* The pace of submissions, on a simulated card whose speed is known. */
#include "backends/vulkan/pace.h"

#include "tests/unit/check.h"

#define GROUP_WORK 1e7

/* Cuts a grid as the stream does, and returns its longest submission. The workgroups from `n_busy`
 * on find nothing to do. */
static double run(Pace *pace, Grid grid, size_t n_busy, double rate) {
    double longest = 0;
    for (size_t done = 0, n; done < grid.n_groups; done += n) {
        ShaderWork one = {0}, part = {0};
        qn_vk_count_groups(&one, SHADER_TILE, grid, done, 1);
        n = (size_t)(TARGET_SECONDS / qn_vk_predict(pace, &one));
        n = MIN(MAX(n, 1), grid.n_groups - done);
        qn_vk_count_groups(&part, SHADER_TILE, grid, done, n);

        const size_t busy = done < n_busy ? MIN(n, n_busy - done) : 0;
        const double seconds = 1e-5 + (double)busy * GROUP_WORK / rate;
        qn_vk_learn(pace, &part, seconds);
        longest = MAX(longest, seconds);
    }
    return longest;
}

static Grid grid_of(size_t n_groups, size_t n_certain) {
    return (Grid){n_groups, n_certain, GROUP_WORK * (double)n_groups};
}

TEST(empty_tiles_do_not_pass_for_speed) {
    uint64_t seed = 1;
    Pace pace;
    qn_vk_pace_init(&pace);
    for (int i = 0; i < 100; i++) {
        const size_t n_busy = 1000 + random_below(&seed, 19000);
        assert_true(run(&pace, grid_of(20000, 1000), n_busy, 3e10) < 1.1 * TARGET_SECONDS);
    }
}

TEST(experts_alone_still_teach_the_speed_of_a_quick_card) {
    const Grid grid = grid_of(20000, 4000);
    ShaderWork whole = {0};
    qn_vk_count_groups(&whole, SHADER_TILE, grid, 0, grid.n_groups);
    Pace pace;
    qn_vk_pace_init(&pace);
    for (int i = 0; i < 3; i++) run(&pace, grid, 15000, 2e13);
    assert_true(qn_vk_predict(&pace, &whole) < TARGET_SECONDS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(empty_tiles_do_not_pass_for_speed),
        cmocka_unit_test(experts_alone_still_teach_the_speed_of_a_quick_card),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
