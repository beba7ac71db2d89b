/* The sizes are computed in doubles, operation for operation as the processors do in Python: exact
 * arithmetic would now and then round to another size. */
#include "image/tiling.h"

#include <math.h>

enum {
    MAX_GRID_EDGE = 4096, /* Idefics3's, whatever its settings say */
    MAX_ASPECT = 200,     /* Qwen's */
};

typedef struct Extent {
    double width, height;
} Extent;

/* The sizes that a picture goes through. A grid's tiles are cut from the last but one. */
typedef struct Route {
    int n_sizes;
    Extent sizes[MAX_RESIZES];
} Route;

static Extent square(int side) {
    return (Extent){side, side};
}

static double round_up(double n, int unit) {
    return ceil(n / unit) * unit;
}

/* Sets the longer side. The other keeps the shape, rounded down, and then up to a multiple. */
static Extent fit(Extent from, double longest, int multiple) {
    const double aspect = from.width / from.height;
    if (from.width >= from.height)
        return (Extent){longest, MAX(round_up(floor(longest / aspect), multiple), 1)};
    return (Extent){MAX(round_up(floor(longest * aspect), multiple), 1), longest};
}

static Route grid_route(const Tiling *tiling, Extent from) {
    const Extent whole = square(tiling->side);
    if (!tiling->longest_edge) return (Route){1, {whole}};
    Extent first = fit(from, tiling->longest_edge, 2);
    if (MAX(first.width, first.height) > MAX_GRID_EDGE) first = fit(first, MAX_GRID_EDGE, 1);

    const double longest = round_up(MAX(first.width, first.height), tiling->side);
    if (tiling->no_splitting || longest == tiling->side) return (Route){2, {first, whole}};
    return (Route){3, {first, fit(first, longest, tiling->side), whole}};
}

static Extent area_extent(const Tiling *tiling, Extent from) {
    const double unit = tiling->unit, area = from.width * from.height;
    const double least = (double)tiling->min_pixels, most = (double)tiling->max_pixels;
    /* Halves go to the even multiple. */
    const Extent nearest = {rint(from.width / unit) * unit, rint(from.height / unit) * unit};
    if (nearest.width * nearest.height > most) {
        const double shrink = sqrt(area / most);
        return (Extent){MAX(floor(from.width / shrink / unit), 1) * unit,
                        MAX(floor(from.height / shrink / unit), 1) * unit};
    }
    if (nearest.width * nearest.height < least) {
        const double grow = sqrt(least / area);
        return (Extent){round_up(from.width * grow, tiling->unit),
                        round_up(from.height * grow, tiling->unit)};
    }
    return nearest;
}

static Extent budget_extent(const Tiling *tiling, Extent from) {
    const double unit = tiling->unit, most = (double)tiling->max_pixels;
    const double scale = sqrt(most / (from.width * from.height));
    const double columns = floor(scale * from.width / unit),
                 rows = floor(scale * from.height / unit);
    if (columns && rows) return (Extent){columns * unit, rows * unit};

    /* A strip too thin for that is one unit across. */
    const double aspect = MAX(from.width, from.height) / MIN(from.width, from.height);
    const double length = floor(MIN(aspect, most / (unit * unit))) * unit;
    return rows ? (Extent){unit, length} : (Extent){length, unit};
}

static QuernStatus find_route(Route *route, const Tiling *tiling, ImageSize size, QuernError *err) {
    const Extent from = {size.width, size.height};
    const bool by_side = !tiles_vary(tiling->rule);
    if (by_side ? tiling->side < 1 || tiling->longest_edge < 0
                : tiling->unit < 1 || tiling->max_pixels < 1)
        return FAIL(err, QUERN_ERR_ARGUMENT, "the size to resize pictures to is not positive");
    if (tiling->rule == TILING_AREA &&
        MAX(from.width, from.height) > MAX_ASPECT * MIN(from.width, from.height))
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "the picture has %d x %d pixels, and this model takes none with a side over %d "
                    "times the other",
                    size.width, size.height, MAX_ASPECT);

    switch (tiling->rule) {
    case TILING_GRID: *route = grid_route(tiling, from); break;
    case TILING_AREA: *route = (Route){1, {area_extent(tiling, from)}}; break;
    case TILING_BUDGET: *route = (Route){1, {budget_extent(tiling, from)}}; break;
    default: *route = (Route){1, {square(tiling->side)}};
    }
    for (int i = 0; i < route->n_sizes; i++) {
        const Extent to = route->sizes[i];
        if (MIN(to.width, to.height) < 1 || MAX(to.width, to.height) > MAX_IMAGE_SIDE ||
            to.width * to.height > MAX_IMAGE_PIXELS)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "a picture of %d x %d pixels cannot be resized to %.0f x %.0f", size.width,
                        size.height, to.width, to.height);
    }
    return QUERN_OK;
}

static ImageSize size_of(Extent extent) {
    return (ImageSize){(int)extent.width, (int)extent.height};
}

static TilePlan plan_of(const Route *route) {
    TilePlan plan = {.tile = size_of(route->sizes[route->n_sizes - 1])};
    if (route->n_sizes == MAX_RESIZES) {
        const ImageSize grid = size_of(route->sizes[1]);
        plan.rows = grid.height / plan.tile.height;
        plan.columns = grid.width / plan.tile.width;
    }
    plan.n_tiles = plan.rows * plan.columns + 1;
    return plan;
}

QuernStatus qn_plan_tiles(TilePlan *plan, const Tiling *tiling, ImageSize size, QuernError *err) {
    Route route;
    TRY(find_route(&route, tiling, size, err));
    *plan = plan_of(&route);
    return QUERN_OK;
}

QuernStatus qn_cut_tile(Image *tile, const Tiling *tiling, const Image *image, int index,
                        Pool *pool, QuernError *err) {
    Route route;
    *tile = (Image){0};
    TRY(find_route(&route, tiling, image->size, err));
    const TilePlan plan = plan_of(&route);
    if (index < 0 || index >= plan.n_tiles)
        return FAIL(err, QUERN_ERR_ARGUMENT, "there is no tile %d among %d", index, plan.n_tiles);

    Resizing resizing = {.filter = tiling->filter, .n_sizes = route.n_sizes, .crop = plan.tile};
    for (int i = 0; i < route.n_sizes; i++) resizing.sizes[i] = size_of(route.sizes[i]);
    if (index < plan.rows * plan.columns) {
        resizing.n_sizes--;
        resizing.left = index % plan.columns * plan.tile.width;
        resizing.top = index / plan.columns * plan.tile.height;
    }
    return qn_image_resize(tile, image, &resizing, pool, err);
}
