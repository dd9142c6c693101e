"""The private names of Lightning Fabric's wrappers, in both of its packages. Tests fail when one changes."""

_PACKAGES = ("lightning.fabric", "lightning_fabric")
INNER_MODULE = "_forward_module"  # the model inside whatever the strategy has wrapped it in
MODULES = {f"{package}.wrappers._FabricModule": INNER_MODULE for package in _PACKAGES}
OPTIMIZERS = {f"{package}.wrappers._FabricOptimizer": "optimizer" for package in _PACKAGES}
