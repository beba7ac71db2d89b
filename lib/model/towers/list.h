/* Every tower, in the order of their names. family.c includes this with its own FAMILY(). */
FAMILY(gemma3_tower)
FAMILY(idefics3_tower)
