"""The config of each model type's checkpoint."""

from families import FAMILIES

CONFIGS = {name: family.config for name, family in FAMILIES.items()}
