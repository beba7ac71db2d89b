/* The recurrent ops. A state stays in registers while its sequence's tokens go by. */
#include "common.cuh"

DEVICE float *slot_of(const StateArgs &s, const StepRow &token) {
    return (float *)(unit_of(s.slots, token.sequence) + s.offset);
}

/* A thread has one channel of one sequence, whose slot holds the latest inputs in a ring, by
 * position. job.count is the number of taps; those before them are zero. */
KERNEL(conv, ConvJob, THREADS, 1) {
    const ConvArgs &args = job.args;
    const uint32_t across = DIV_UP(args.channels, THREADS);
    const uint32_t channel = block_index() % across * THREADS + thread_index();
    if (channel >= args.channels) return;
    int row = at<int32_t>(push.firsts)[block_index() / across];
    const StepRow &first = token_of(push, row);
    float *ring = slot_of(args.state, first) + channel, taps[MAX_TAPS], inputs[MAX_TAPS];
    const float bias = args.bias ? at<float>(args.bias)[channel] : 0;
    UNROLLED for (int i = 0; i < MAX_TAPS; i++) {
        const int tap = i - (MAX_TAPS - (int)job.count), position = first.position - (MAX_TAPS - i);
        taps[i] = tap >= 0 ? at<float>(args.taps)[tap * args.channels + channel] : 0;
        inputs[i] = tap > 0 && position >= 0 ? ring[position % args.ring * args.channels] : 0;
    }
    for (int position = first.position; row >= 0; position++, row = token_of(push, row).next) {
        const float x = row_of(push, args.source, row)[channel];
        float sum = bias;
        UNROLLED for (int i = 0; i < MAX_TAPS; i++) {
            inputs[i] = i + 1 < MAX_TAPS ? inputs[(i + 1) % MAX_TAPS] : x;
            sum = fmaf(taps[i], inputs[i], sum);
        }
        row_of(push, args.result, row)[channel] = silu(sum);
        if (first.length - position <= (int)args.ring)
            ring[position % args.ring * args.channels] = x;
    }
}

/* Takes a share of a unit through a sequence's tokens. With rollback the unit's state is followed
 * by two earlier ones and a log of inputs. A replay reads the log, which other threads of a run
 * would be overwriting, so it is a launch of its own. */
template <typename Share>
DEVICE void recur(Share &share, const Push &push, const StateArgs &s, uint32_t sequence,
                  uint32_t unit) {
    int row = at<int32_t>(push.firsts)[sequence];
    const StepRow &first = token_of(push, row);
    if (s.replay && !first.rewound) return;
    float *own = slot_of(s, first) + (size_t)unit * s.unit_floats;
    const int from = s.replay ? first.position & -ROLLBACK : first.position;
    if (from > 0)
        share.move(own + (s.replay ? 1 + from / ROLLBACK % 2 : 0) * s.state_floats, false);
    for (int position = from; position < (s.replay ? first.position : first.length); position++) {
        const bool logs = !s.replay && s.rollback && first.length - position <= LOGGED;
        share.step(row, own + 3 * s.state_floats + position % LOGGED * s.input_floats, logs);
        if (logs && (position + 1) % ROLLBACK == 0)
            share.move(own + (1 + (position + 1) / ROLLBACK % 2) * s.state_floats, true);
        if (!s.replay) row = token_of(push, row).next;
    }
    share.move(own, true);
}

/* Some of one channel's state. A unit is a span of channels, and its log has x, step and b. */
struct ScanShare {
    enum { SIZE = 16 };
    const Push &push;
    const ScanArgs &args;
    uint32_t channel, first, n;
    bool is_last;
    float state[SIZE], rates[SIZE];

    METHOD void move(float *stored, bool saves) {
        stored += first * SPAN + channel % SPAN;
        UNROLLED for (uint32_t i = 0; i < SIZE; i++) {
            if (i < n && saves) stored[i * SPAN] = state[i];
            if (i < n && !saves) state[i] = stored[i * SPAN];
        }
    }

    /* The shares' outputs add up in the result. */
    METHOD void step(int row, float *log, bool logs) {
        const bool replay = args.state.replay;
        const uint32_t own = channel % SPAN;
        const float x = replay ? log[own] : row_of(push, args.x, row)[channel];
        const float dt = replay ? log[SPAN + own] : row_of(push, args.step, row)[channel];
        const float *b = (replay ? log + 2 * SPAN : row_of(push, args.b, row)) + first;
        const float *c = row_of(push, args.c, row) + first;
        float *result = row_of(push, args.result, row) + channel;
        float y = first && !replay ? *result : at<float>(args.d)[channel] * x;
        UNROLLED for (uint32_t i = 0; i < SIZE; i++) {
            if (i >= n) break;
            state[i] = fmaf(state[i], expf(dt * rates[i]), dt * x * b[i]);
            y = fmaf(state[i], c[i], y);
        }
        if (!replay) *result = is_last ? y * silu(row_of(push, args.gate, row)[channel]) : y;
        if (!logs) return;
        log[own] = x;
        log[SPAN + own] = dt;
        for (uint32_t i = 0; !own && i < n; i++) log[2 * SPAN + first + i] = b[i];
    }
};

KERNEL(scan, ScanJob, THREADS, 1) {
    const ScanArgs &args = job.args;
    const uint32_t across = DIV_UP(args.channels, THREADS);
    const uint32_t channel = block_index() % across * THREADS + thread_index();
    if (channel >= args.channels) return;
    for (uint32_t first = 0; first < job.size; first += ScanShare::SIZE) {
        const uint32_t n = MIN(job.size - first, (uint32_t)ScanShare::SIZE);
        ScanShare share = {push, args, channel, first, n, first + n == job.size, {}, {}};
        UNROLLED for (uint32_t i = 0; i < ScanShare::SIZE; i++) {
            if (i < n) share.rates[i] = at<float>(args.a)[(first + i) * args.channels + channel];
        }
        recur(share, push, args.state, block_index() / across, channel / SPAN);
    }
}

/* A unit is a value head. Each of its values has its own row of the state, which a warp holds, so
 * tokens go by without a barrier. The log has the values, the key, alpha and beta. */
template <int MAX_SIZE> struct DeltaShare {
    enum { N = MAX_SIZE / WARP };
    const Push &push;
    const DeltaArgs &args;
    uint32_t size, head, index;
    float state[N];

    METHOD float own(const float *x, uint32_t i) const {
        return i * WARP + lane_index() < size ? x[i * WARP + lane_index()] : 0;
    }

    METHOD void move(float *stored, bool saves) {
        stored += index * size;
        UNROLLED for (uint32_t i = 0; i < N; i++) {
            if (!saves) state[i] = own(stored, i);
            if (saves && i * WARP + lane_index() < size) stored[i * WARP + lane_index()] = state[i];
        }
    }

    /* Updates the state, and returns its product with the query. */
    METHOD float learn(const float *query, const float *key, float value, float decay, float rate) {
        float keys[N], key_squares = 0, recalled = 0, query_squares = 0, y = 0;
        UNROLLED for (uint32_t i = 0; i < N; i++) {
            keys[i] = own(key, i);
            key_squares = fmaf(keys[i], keys[i], key_squares);
            recalled = fmaf(state[i], keys[i], recalled);
        }
        const float scale = 1 / sqrtf(lanes_sum(key_squares) + args.epsilon);
        const float change = (value - lanes_sum(recalled) * decay * scale) * rate * scale;
        UNROLLED for (uint32_t i = 0; i < N; i++) {
            const float asked = own(query, i);
            state[i] = fmaf(state[i], decay, keys[i] * change);
            query_squares = fmaf(asked, asked, query_squares);
            y = fmaf(state[i], asked, y);
        }
        return lanes_sum(y) / sqrtf((lanes_sum(query_squares) + args.epsilon) * size);
    }

    METHOD void step(int row, float *log, bool logs) {
        const bool replay = args.state.replay;
        const float *source = row_of(push, args.source, row);
        const float *query = source + head % args.n_keys * size;
        const float *key = replay ? log + size : query + args.n_keys * size;
        const float value = replay ? log[index] : source[(2 * args.n_keys + head) * size + index];
        const float alpha = replay ? log[2 * size] : row_of(push, args.alpha, row)[head];
        const float beta = replay ? log[2 * size + 1] : row_of(push, args.beta, row)[head];
        const float decay =
            expf(at<float>(args.a)[head] * softplus(alpha + at<float>(args.alpha_bias)[head]));
        const float y = learn(query, key, value, decay, sigmoid(beta));
        if (lane_index() || replay) return;
        row_of(push, args.result, row)[head * size + index] = y;
        if (!logs) return;
        log[index] = value;
        log[size + index] = key[index];
        if (index) return;
        log[2 * size] = alpha;
        log[2 * size + 1] = beta;
    }
};

template <int MAX_SIZE> DEVICE void delta(const Push &push, const DeltaJob &job) {
    const uint32_t across = DIV_UP(job.size, THREADS / WARP), unit = block_index() / across;
    const uint32_t index = block_index() % across * (THREADS / WARP) + warp_index();
    if (index >= job.size) return;
    DeltaShare<MAX_SIZE> share = {push, job.args, job.size, unit % job.args.n_values, index, {}};
    recur(share, push, job.args.state, unit / job.args.n_values, share.head);
}

KERNEL(delta_small, DeltaJob, THREADS, 1) {
    delta<SMALL_DELTA>(push, job);
}

KERNEL(delta_large, DeltaJob, THREADS, 1) {
    delta<MAX_HEAD_SIZE>(push, job);
}
