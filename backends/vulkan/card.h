/* The physical devices that can run quern's shaders, and what each allows. */
#pragma once

#include "api.h"

enum { MAX_CARDS = 16 };

/* QUERN_VULKAN can lower these, to force the paths that other devices would take. */
typedef struct Limits {
    uint64_t team;       /* invocations that shuffle values among themselves */
    uint64_t groups;     /* in a dispatch */
    uint64_t shared;     /* bytes in a workgroup */
    uint64_t range;      /* bytes in a piece of a weight or a cache */
    uint64_t allocation; /* bytes in anything */
    uint64_t memory;     /* bytes in all */
    uint64_t staging;    /* bytes in a slot of the ring */
    uint64_t work;       /* multiply-adds in a submission, however quick */
    uint64_t dot;        /* 0: no integer dot products; 1: if they are fast; 2: even if not */
    uint64_t coop;       /* 0: no cooperative matrices */
} Limits;

typedef struct Card {
    VkPhysicalDevice physical;
    char name[16];
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    uint8_t uuid[VK_UUID_SIZE], driver_uuid[VK_UUID_SIZE];
    uint32_t heap, queue_family;
    uint32_t timestamp_bits; /* 0 if the queue has no clock */
    uint32_t subgroup;       /* its size, or 0 if that may vary */
    bool pins_subgroup, has_budget, is_portable, has_fast_dot;
    uint32_t fragment[3]; /* M, N and K of the cooperative matrices to use */
    Limits limits;
} Card;

/* NULL past the last. Real GPUs come first. */
const Card *qn_vk_card(int index);

/* The card's limits with those of QUERN_VULKAN. `dot` and `coop` come back as 0 or 1. */
QuernStatus qn_vk_limits(const Card *card, Limits *limits, QuernError *err);

/* What is left of its main heap, where this process is known to hold `held` bytes. */
size_t qn_vk_free_memory(const Card *card, size_t held);
