/* The families of vision towers. Each is a Family named "clip", as its files' architecture is, with
 * a Tower beside its tables. A new one is a file in towers/ and a line in its list.h.
 *
 * A tile is cut into patches, and each square block of merge * merge patches becomes one row of the
 * text model. So a tower has two graphs. The encoder, which is the family's `forward`, has a row
 * for each patch, block after block. The projector has a row for each block, and takes the
 * encoder's outputs as its inputs, in their order. Its own outputs, side by side, are the text
 * model's row. */
#pragma once

#include "format/gguf_layouts.h"
#include "image/tiling.h"
#include "model/builder.h"

#define PROJECTOR_KEY "clip.projector_type"

/* Where a row finds its setting. */
#define VISION(name) "vision_config." name
#define PROCESSOR(name) "image_processor." name
#define AXIAL_ROPE_BASE VISION("rope_parameters.rope_theta|") VISION("rope_theta")

/* Pillow's numbers, by which processors name their filters. */
enum { PILLOW_LANCZOS = 1, PILLOW_BILINEAR, PILLOW_BICUBIC };

enum { MAX_PATCH_SIDE = 128 };

/* A patch's place in its tile, and the tile's size, all counted in patches. */
typedef struct Patch {
    int x, y;
    ImageSize grid;
} Patch;

typedef struct Tower {
    const char *projector;     /* clip.projector_type */
    const char *text_families; /* that take its rows, as "first|second" */
    TilingRule rule;
    bool two_way, has_axes; /* as in VisionInfo */
    bool centres;           /* a pixel's value x, once normalized, becomes 2 * x - 1 */
    bool averages;          /* a block is the mean of its patches, rather than all side by side */

    /* Makes a patch's row of the encoder's second input from the values of POSITION_EMBD. */
    void (*position)(const Hyper *h, const float *table, Patch patch, float *row);

    ValueId (*project)(Builder *b);
} Tower;

/* The sizes, and the settings that every image processor has. In config.json's place, a tower's
 * rows read the whole of it, with the processor's settings under "image_processor". A family's own
 * trait sets tower.merge, and is followed by qn_tiles. */
extern const Trait qn_tower;

/* Checks that tiles divide into blocks, and works out the sizes that follow from them. */
extern const Trait qn_tiles;

/* Layers of attention and a GELU, and the settings of a RoPE on two axes, but for its base. */
extern const Trait qn_tower_layers, qn_axial_rope;

/* What the encoder takes for a byte of a pixel. */
static inline float pixel_value(const Hyper *h, int colour, int level) {
    const double x = (level / 255.0 - h->tower.mean[colour]) / h->tower.std[colour];
    return (float)(h->family->tower->centres ? 2 * x - 1 : x);
}

/* Makes an encoder's two inputs, and gives the patches times `kernel`, plus their positions. */
ValueId qn_embed_patches(Builder *b, WeightId kernel);

/* SigLIP, on tiles of one size. */
extern const Trait qn_siglip;
ValueId qn_siglip_forward(Builder *b);
void qn_siglip_position(const Hyper *h, const float *table, Patch patch, float *row);

/* What Gemma 4's two towers share: a budget of rows, a table of positions for each axis, and the
 * projector. */
extern const Trait qn_gemma4_pictures;
void qn_gemma4_position(const Hyper *h, const float *table, Patch patch, float *row);
ValueId qn_gemma4_project(Builder *b);

/* The source_row of patches that a checkpoint has as [y][x][colour], not [colour][y][x]. */
int64_t qn_by_pixel(const Hyper *h, int64_t index);

/* Refuses a processor that cuts other patches or blocks than the tower takes. */
QuernStatus qn_check_patches(const Hyper *h, const char *merge_name, QuernError *err);

/* Refuses a side of the processor's tiles other than the one that the table of positions has. */
QuernStatus qn_check_tile_side(const Hyper *h, const char *name, int side, QuernError *err);

/* Each gives a tower's family, or fails by naming those that we have. */
QuernStatus qn_tower_named(const Family **family, Text projector, QuernError *err);
QuernStatus qn_tower_of_config(const Family **family, const ModelType **type, const json_t *config,
                               QuernError *err);

/* Adds a folder's processor settings to its config.json. */
QuernStatus qn_gather_processor(json_t *config, Source *source, QuernError *err);

/* As qn_hyper_from_gguf(), which takes no vision file. */
QuernStatus qn_tower_hyper(Hyper *h, const Gguf *gguf, QuernError *err);

Tiling qn_tower_tiling(const Hyper *h);

/* As qn_source_graph(), for a source of that Hyper. */
QuernStatus qn_tower_graphs(const Source *source, const Hyper *h, Graph *encoder, Graph *projector,
                            QuernError *err);

/* Whether a vision file's tensor belongs to the encoder of sound that it may have too. */
bool qn_is_audio_tensor(const char *name);

/* Whether a checkpoint folder has a tower, of a kind that we run or not. */
bool qn_checkpoint_has_tower(const char *path);
