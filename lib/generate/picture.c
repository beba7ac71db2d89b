#include "generate/picture.h"

#include "config.h"

#if QN_HAVE_IMAGES
#include <nettle/sha2.h>

/* What the tower then does to the pixels is part of its own identity. */
static void take_digest(Picture *p, const Tiling *tiling) {
    const int32_t cut[] = {(int32_t)tiling->rule, (int32_t)tiling->filter, tiling->longest_edge,
                           p->plan.rows,          p->plan.columns,         p->plan.tile.width,
                           p->plan.tile.height};
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, sizeof(cut), (const uint8_t *)cut);
    sha256_update(&hash, p->file.size, (const uint8_t *)p->file.data);
    sha256_digest(&hash, sizeof(p->digest), p->digest);
}
#else
static void take_digest(Picture *p, const Tiling *tiling) {
    (void)p, (void)tiling; /* qn_image_measure() has refused it */
}
#endif

QuernStatus qn_picture_init(Picture *p, Text file, const char *name, const Tiling *tiling,
                            QuernError *err) {
    *p = (Picture){.file = file, .name = name};
    ImageSize size;
    QuernStatus status = qn_image_measure(&size, file, err);
    if (!status) status = qn_plan_tiles(&p->plan, tiling, size, err);
    if (status)
        qn_error_prefix(err, name);
    else
        take_digest(p, tiling);
    return status;
}

QuernStatus qn_picture_check(Text file, const char *name, QuernError *err) {
    Image image = {0};
    const QuernStatus status = qn_image_decode(&image, file, err);
    if (status) qn_error_prefix(err, name);
    qn_image_free(&image);
    return status;
}
