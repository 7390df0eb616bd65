"""Loading, training and saving the model. Only this package imports torch."""

import logging
import warnings

# Workers run offline on purpose. These say only that, in words that suggest a fault.
for _name in ("bitsandbytes.backends.cpu.ops", "kernels"):
    logging.getLogger(_name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "Could not find a config file in", module="peft")
