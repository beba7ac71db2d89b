// Sums over a workgroup, and the norms that are made of them. Every invocation must take part.
shared float team_results[GROUP_SIZE / TEAM];

float group_reduce(float x, bool is_max) {
    x = is_max ? team_max(x) : team_sum(x);
    barrier();
    if (lane == 0) team_results[team] = x;
    barrier();
    x = team_results[0];
    UNROLLED for (uint i = 1; i < GROUP_SIZE / TEAM; i++) {
        x = is_max ? max(x, team_results[i]) : x + team_results[i];
    }
    return x;
}

// The mean to subtract, and then the factor to multiply by.
vec2 norm_factors(NormRecord norm, Floats x, uint n) {
    if (norm.weight == 0) return vec2(0, 1);
    float mean = 0, squares = 0;
    if (norm.centered != 0) {
        for (uint i = thread; i < n; i += GROUP_SIZE) mean += x.at[i];
        mean = group_reduce(mean, false) / n;
    }
    for (uint i = thread; i < n; i += GROUP_SIZE) squares += (x.at[i] - mean) * (x.at[i] - mean);
    return vec2(mean, 1 / sqrt(group_reduce(squares, false) / n + norm.epsilon));
}

float normalized(NormRecord norm, vec2 factors, Floats x, uint i) {
    float y = (x.at[i] - factors.x) * factors.y;
    if (norm.weight != 0) y *= Floats(norm.weight).at[i];
    if (norm.bias != 0) y += Floats(norm.bias).at[i];
    return y;
}
