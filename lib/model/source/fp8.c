#include "model/source/fp8.h"

#include <math.h>
#include <stdio.h>

#include "format/json.h"

/* The codes */

static void fill_values(float values[256], int mantissa_bits, int bias) {
    const int one = 1 << mantissa_bits;
    for (int code = 0; code < 128; code++) {
        const int exponent = code / one, mantissa = code % one + (exponent ? one : 0);
        values[code] = ldexpf((float)mantissa, MAX(exponent, 1) - bias - mantissa_bits);
    }
    if (mantissa_bits == 2) { /* E5M2 ends as IEEE's formats do; E4M3 has one NaN and no infinity */
        values[124] = INFINITY;
        values[125] = values[126] = NAN;
    }
    values[127] = NAN;
    for (int code = 0; code < 128; code++) values[128 + code] = -values[code];
}

bool qn_is_fp8(const SafeTensor *tensor) {
    return !strcmp(tensor->dtype, "F8_E4M3") || !strcmp(tensor->dtype, "F8_E5M2");
}

/* The settings */

static bool says(const json_t *object, const char *key, const char *word) {
    return text_equal(text_of_json(json_object_get(object, key)), text_of(word));
}

static QuernStatus refuse(const json_t *object, const char *key, QuernError *err) {
    const char *value = json_string_value(json_object_get(object, key));
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s%s%.64s is not supported", key, value ? " " : "",
                 value ? value : "");
    qn_error_hint(err, "start from the model's F32, F16, BF16 or FP8 checkpoint");
    return QUERN_ERR_UNSUPPORTED;
}

static QuernStatus take_block(Fp8Config *fp8, const json_t *object, const char *key,
                              QuernError *err) {
    const json_t *size = json_object_get(object, key);
    int64_t rows, cols;
    if (!size || json_is_null(size)) return QUERN_OK;
    if (json_array_size(size) != 2 || !qn_json_int(json_array_get(size, 0), &rows) ||
        !qn_json_int(json_array_get(size, 1), &cols) || rows < 1 || cols < 1)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: needs two positive integers", key);
    if (fp8->block_rows && (rows != fp8->block_rows || cols != fp8->block_cols))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: differs between the groups", key);
    fp8->block_rows = rows;
    fp8->block_cols = cols;
    return QUERN_OK;
}

static QuernStatus take_compressed_tensors(Fp8Config *fp8, const json_t *settings,
                                           QuernError *err) {
    const json_t *sparsity = json_object_get(settings, "sparsity_config");
    if (!says(settings, "format", "float-quantized") &&
        !says(settings, "format", "naive-quantized"))
        return refuse(settings, "format", err);
    if (json_object_size(json_object_get(settings, "transform_config")))
        return refuse(settings, "transform_config", err);
    if (json_object_size(sparsity) && !says(sparsity, "format", "dense"))
        return refuse(settings, "sparsity_config", err);
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(settings, "config_groups"), name, group) {
        const json_t *weights = json_object_get(group, "weights");
        if (!json_is_object(weights)) continue;
        if (!says(weights, "type", "float")) return refuse(weights, "type", err);
        if (json_number_value(json_object_get(weights, "num_bits")) != 8)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "num_bits: only 8 is supported");
        if (says(weights, "strategy", "block"))
            TRY(take_block(fp8, weights, "block_structure", err));
        else if (!says(weights, "strategy", "tensor") && !says(weights, "strategy", "channel"))
            return refuse(weights, "strategy", err);
    }
    return QUERN_OK;
}

static QuernStatus take_method(Fp8Config *fp8, const json_t *settings, QuernError *err) {
    if (says(settings, "quant_method", "fp8"))
        return take_block(fp8, settings, "weight_block_size", err);
    if (says(settings, "quant_method", "compressed-tensors"))
        return take_compressed_tensors(fp8, settings, err);
    if (says(settings, "quant_method", "fbgemm_fp8")) return QUERN_OK;
    return refuse(settings, "quant_method", err);
}

QuernStatus qn_fp8_take_config(Fp8Config *fp8, json_t *config, QuernError *err) {
    static const char key[] = "quantization_config";
    json_t *text = json_object_get(config, "text_config");
    const json_t *settings = json_object_get(config, key);
    if (!json_is_object(settings)) settings = json_object_get(text, key);
    /* MXFP4 is for the family to take or refuse. */
    if (!json_object_get(settings, "quant_method") || says(settings, "quant_method", "mxfp4"))
        return QUERN_OK;
    const QuernStatus status = take_method(fp8, settings, err);
    if (status) qn_error_prefix(err, key);
    TRY(status);
    fp8->enabled = true;
    fill_values(fp8->e4m3, 3, 7);
    fill_values(fp8->e5m2, 2, 15);
    json_object_del(config, key);
    json_object_del(text, key);
    return QUERN_OK;
}

/* The scales */

bool qn_is_activation_scale(const char *name) {
    static const char *const endings[] = {".input_scale",     ".input_scale_ub", ".output_scale",
                                          "activation_scale", ".q_scale",        ".k_scale",
                                          ".v_scale",         ".kv_scale",       ".prob_scale"};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (text_ends(text_of(name), text_of(endings[i]))) return true;
    return false;
}

static int64_t count_values(const SafeTensor *t) {
    size_t count = 1; /* the reader has checked that it does not overflow */
    for (int i = 0; i < t->n_dims; i++) count *= t->shape[i];
    return (int64_t)count;
}

/* Whether the scales make a grid of such blocks. A grid of one column may be saved as a vector. */
static bool try_blocks(Fp8Tensor *t, int64_t block_rows, int64_t block_cols) {
    const int64_t n_matrices = count_values(t->codes) / (t->rows * t->cols);
    const int64_t down = DIV_UP(t->rows, block_rows), across = DIV_UP(t->cols, block_cols);
    const int64_t last = t->scales->n_dims ? t->scales->shape[t->scales->n_dims - 1] : 1;
    const bool is_vector = t->scales->n_dims < t->codes->n_dims && across == 1;
    t->block_rows = block_rows;
    t->block_cols = block_cols;
    t->scales_per_matrix = down * across;
    return count_values(t->scales) == n_matrices * down * across && (last == across || is_vector);
}

QuernStatus qn_fp8_open(Fp8Tensor *t, const Fp8Config *fp8, const Safetensors *set,
                        const SafeTensor *codes, QuernError *err) {
    char name[512];
    if (codes->n_dims < 2 || !codes->size || codes->size != (size_t)count_values(codes))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: its %zu bytes are not a matrix of %s", codes->name,
                    codes->size, codes->dtype);
    *t = (Fp8Tensor){.codes = codes,
                     .values = strcmp(codes->dtype, "F8_E5M2") ? fp8->e4m3 : fp8->e5m2,
                     .rows = codes->shape[codes->n_dims - 2],
                     .cols = codes->shape[codes->n_dims - 1]};
    /* Whichever its name, a scale multiplies. */
    for (int i = 0; !t->scales && i < 2; i++) {
        snprintf(name, sizeof(name), "%s%s", codes->name, i ? "_scale_inv" : "_scale");
        t->scales = qn_safetensors_find(set, name);
    }
    if (!t->scales) return FAIL(err, QUERN_ERR_FORMAT, "%s: the tensor is missing", name);
    TRY(qn_safetensors_usable(t->scales, err));

    if (fp8->block_rows && try_blocks(t, fp8->block_rows, fp8->block_cols)) return QUERN_OK;
    if (try_blocks(t, 1, t->cols) || try_blocks(t, t->rows, t->cols)) return QUERN_OK;
    t->scales_per_matrix = 0;
    if (count_values(t->scales) == 1) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT,
                "%s: its shape gives neither one scale, nor one for each row, nor one for each "
                "block of quantization_config",
                name);
}

void qn_fp8_decode(const Fp8Tensor *t, float *out, int64_t first, int64_t n) {
    const int64_t across = DIV_UP(t->cols, t->block_cols);
    for (int64_t at = first, end = first + n; at < end;) {
        const int64_t col = at % t->cols, row = at / t->cols % t->rows;
        const int64_t matrix = at / t->cols / t->rows;
        const int64_t block =
            matrix * t->scales_per_matrix + row / t->block_rows * across + col / t->block_cols;
        const int64_t in_block = MIN(t->block_cols - col % t->block_cols, t->cols - col);
        float scale;
        qn_decode(t->scales->type, &scale, t->scales->data + type_bytes(t->scales->type, block), 1);
        for (const int64_t stop = MIN(end, at + in_block); at < stop; at++)
            *out++ = t->values[t->codes->data[at]] * scale;
    }
}
