/* Every tower, in the order of their names. family.c includes this with its own FAMILY(). */
FAMILY(gemma3_tower)
FAMILY(gemma4uv_tower)
FAMILY(gemma4v_tower)
FAMILY(idefics3_tower)
FAMILY(qwen3vl_tower)
