"""Programs that run on the stand-in phone."""

import execubench

# Where the checkout's top-level folders are, which an installed execubench maps by itself.
execubench.__path__.append("/opt/checkout")
