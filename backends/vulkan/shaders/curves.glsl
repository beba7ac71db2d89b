// Activations. GLSL's tanh() may overflow, and its log() is coarse near 1, so neither is used.
// They are precise so that each pipeline that has them gives the same bits.
precise float sigmoid(float x) {
    const float e = exp(-abs(x));
    return (x < 0 ? e : 1) / (e + 1);
}

precise float silu(float x) {
    return x * sigmoid(x);
}

precise float gelu_tanh(float x) {
    return x * sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x));
}

// For x up to 0.
precise float expm1(float x) {
    float series = 1;
    UNROLLED for (int n = 7; n > 1; n--) series = 1 + series * x * (1.0 / n);
    return x > -0.35 ? series * x : exp(x) - 1;
}

// ln(1 + e) is 2 atanh(e / (e + 2)).
precise float softplus(float x) {
    const float e = exp(-abs(x)), s = e / (e + 2);
    float series = 0;
    UNROLLED for (int n = 15; n > 0; n -= 2) series = series * s * s + 2.0 / n;
    return max(x, 0) + series * s;
}

// With formula 7.1.26 of Abramowitz and Stegun.
precise float gelu(float x) {
    const float z = abs(x) * 0.70710678, t = 1 / (1 + 0.3275911 * z);
    const float p =
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    const float tail = 0.5 * p * t * exp(-z * z);
    return x * (x < 0 ? tail : 1 - tail);
}

precise float tanh_of(float x) {
    const float e = expm1(-2 * abs(x));
    return -sign(x) * e / (e + 2);
}
