// The delta op. A unit is a value head of SIZE. Each of its values has its own row of the state,
// which a team holds, so tokens go by without a barrier.
#version 460
#define ARGS DeltaArgs
#include "common.glsl"
#include "curves.glsl"

const uint SHARE = (SIZE + TEAM - 1) / TEAM;

float state[SHARE];
uint head, index;
bool is_spare; // a team past the head's end, which tags along for the shuffles

void move_state(Floats stored, bool saves) {
    UNROLLED for (uint i = 0; i < SHARE; i++) {
        const uint k = i * TEAM + lane;
        if (k < SIZE && !is_spare && saves) stored.at[index * SIZE + k] = state[i];
        if (k < SIZE && !is_spare && !saves) state[i] = stored.at[index * SIZE + k];
    }
}

// The log has the values, the key, alpha and beta.
void step_token(int row, Floats log, bool replay, bool logs) {
    Floats query = row_of(args.source, row, head % args.n_keys * SIZE);
    Floats key =
        replay ? floats_at(uint64_t(log), SIZE) : floats_at(uint64_t(query), args.n_keys * SIZE);
    const float value = replay
                            ? log.at[index]
                            : row_of(args.source, row, (2 * args.n_keys + head) * SIZE).at[index];
    const float alpha = replay ? log.at[2 * SIZE] : row_of(args.alpha, row, 0).at[head];
    const float beta = replay ? log.at[2 * SIZE + 1] : row_of(args.beta, row, 0).at[head];
    const float decay =
        exp(Floats(args.a).at[head] * softplus(alpha + Floats(args.alpha_bias).at[head]));

    float keys[SHARE], key_squares = 0, recalled = 0, query_squares = 0, y = 0;
    UNROLLED for (uint i = 0; i < SHARE; i++) {
        keys[i] = i * TEAM + lane < SIZE ? key.at[i * TEAM + lane] : 0;
        key_squares += keys[i] * keys[i];
        recalled += state[i] * keys[i];
    }
    const float key_scale = 1 / sqrt(team_sum(key_squares) + args.epsilon);
    const float change =
        (value - team_sum(recalled) * decay * key_scale) * sigmoid(beta) * key_scale;
    UNROLLED for (uint i = 0; i < SHARE; i++) {
        const float asked = i * TEAM + lane < SIZE ? query.at[i * TEAM + lane] : 0;
        precise float m = state[i] * decay + keys[i] * change;
        state[i] = m;
        query_squares += asked * asked;
        y += m * asked;
    }
    y = team_sum(y) / sqrt((team_sum(query_squares) + args.epsilon) * SIZE);

    if (lane != 0 || is_spare || replay) return;
    row_of(args.result, row, head * SIZE).at[index] = y;
    if (!logs) return;
    log.at[index] = value;
    log.at[SIZE + index] = key.at[index];
    if (index != 0) return;
    log.at[2 * SIZE] = alpha;
    log.at[2 * SIZE + 1] = beta;
}

#include "recur.glsl"

void main() {
    begin();
    const uint across = div_up(SIZE, THREADS / TEAM);
    index = group_index % across * (THREADS / TEAM) + team;
    is_spare = index >= SIZE;
    index = min(index, SIZE - 1);
    head = group_index / across % args.n_values;
    UNROLLED for (uint i = 0; i < SHARE; i++) state[i] = 0;
    recur(group_index / across / args.n_values, head);
}
