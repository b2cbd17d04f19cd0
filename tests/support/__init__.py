from launcher.utils.libraries import load_bitsandbytes

load_bitsandbytes()  # Before the reference imports it, which would ask the hub for a kernel.
