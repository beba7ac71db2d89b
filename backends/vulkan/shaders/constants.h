/* The library's constants that shaders use: GLSL defines them here, and C checks them. */
#ifndef QN_SHADER_CONSTANTS_H
#define QN_SHADER_CONSTANTS_H

// clang-format off
#define SHARED_CONSTANTS \
    K(SPAN, 32) K(PAGE, 32) K(ROLLBACK, 16) K(LOGGED, 32) K(MAX_EXPERTS, 1024) K(STATE_FULL, 0) \
    K(TYPE_F32, 0) K(TYPE_F16, 1) K(TYPE_Q4_0, 2) K(TYPE_Q4_1, 3) K(TYPE_Q5_0, 6) K(TYPE_Q5_1, 7) \
    K(TYPE_Q8_0, 8) K(TYPE_Q2_K, 10) K(TYPE_Q3_K, 11) K(TYPE_Q4_K, 12) K(TYPE_Q5_K, 13) \
    K(TYPE_Q6_K, 14) K(TYPE_IQ4_NL, 20) K(TYPE_IQ4_XS, 23) K(TYPE_BF16, 30) K(TYPE_MXFP4, 39) \
    K(ACT_SILU, 1) K(ACT_GELU_TANH, 2) K(ACT_GELU, 3) K(ACT_SIGMOID, 4) K(ACT_SOFTPLUS, 5) \
    K(ACT_TANH, 6) K(ACT_XIELU, 7) K(ACT_CLAMPED_SILU, 8) K(ACT_RELU, 9) K(ACT_RELU_SQUARED, 10) \
    K(SCORE_SOFTMAX, 0) K(SCORE_SIGMOID, 1) K(SCORE_SOFTMAX_CHOSEN, 2) \
    K(POOL_MEAN, 0) K(POOL_LAST, 2)
// clang-format on

#ifdef VULKAN
#define K(name, value) const uint name = value;
#else
#define K(name, value) _Static_assert((name) == (value), #name " differs in the shaders");
#endif
SHARED_CONSTANTS
#undef K

#endif
