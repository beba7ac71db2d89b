#include "shaders.h"

#include "backends/backends.h"

static const uint32_t attend[] = {
#include "attend.inc"
};
static const uint32_t clamp[] = {
#include "clamp.inc"
};
static const uint32_t combine[] = {
#include "combine.inc"
};
static const uint32_t conv[] = {
#include "conv.inc"
};
static const uint32_t delta[] = {
#include "delta.inc"
};
static const uint32_t embed[] = {
#include "embed.inc"
};
static const uint32_t gather[] = {
#include "gather.inc"
};
static const uint32_t group[] = {
#include "group.inc"
};
static const uint32_t limits[] = {
#include "limits.inc"
};
static const uint32_t matvec[] = {
#include "matvec.inc"
};
static const uint32_t merge[] = {
#include "merge.inc"
};
static const uint32_t norm[] = {
#include "norm.inc"
};
static const uint32_t pool[] = {
#include "pool.inc"
};
static const uint32_t prepare[] = {
#include "prepare.inc"
};
static const uint32_t route[] = {
#include "route.inc"
};
static const uint32_t scan[] = {
#include "scan.inc"
};
static const uint32_t store[] = {
#include "store.inc"
};
static const uint32_t tile[] = {
#include "tile.inc"
};
#if QN_VULKAN_DOT
static const uint32_t limits_dot[] = {
#include "limits_dot.inc"
};
static const uint32_t matvec_dot[] = {
#include "matvec_dot.inc"
};
#endif
#if QN_VULKAN_COOP
static const uint32_t coop[] = {
#include "coop.inc"
};
#endif

const Shader qn_vk_shaders[N_SHADERS] = {
    [SHADER_ATTEND] = {attend, sizeof(attend)},
    [KERNEL_CLAMP] = {clamp, sizeof(clamp)},
    [KERNEL_COMBINE] = {combine, sizeof(combine)},
    [KERNEL_CONV] = {conv, sizeof(conv)},
    [KERNEL_DELTA] = {delta, sizeof(delta)},
    [KERNEL_EMBED] = {embed, sizeof(embed)},
    [KERNEL_GATHER] = {gather, sizeof(gather)},
    [KERNEL_GROUP] = {group, sizeof(group)},
    [SHADER_LIMITS] = {limits, sizeof(limits)},
    [SHADER_MATVEC] = {matvec, sizeof(matvec)},
    [KERNEL_MERGE] = {merge, sizeof(merge)},
    [KERNEL_NORM] = {norm, sizeof(norm)},
    [KERNEL_POOL] = {pool, sizeof(pool)},
    [SHADER_PREPARE] = {prepare, sizeof(prepare)},
    [KERNEL_ROUTE] = {route, sizeof(route)},
    [KERNEL_SCAN] = {scan, sizeof(scan)},
    [KERNEL_STORE] = {store, sizeof(store)},
    [SHADER_TILE] = {tile, sizeof(tile)},
#if QN_VULKAN_DOT
    [SHADER_LIMITS_DOT] = {limits_dot, sizeof(limits_dot)},
    [SHADER_MATVEC_DOT] = {matvec_dot, sizeof(matvec_dot)},
#endif
#if QN_VULKAN_COOP
    [SHADER_COOP] = {coop, sizeof(coop)},
#endif
};
