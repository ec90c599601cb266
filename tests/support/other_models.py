"""The tiny LLM with a fault put in."""


def with_other_weights(data):
    """Turn the signs of a stretch of the weights, which leaves every logit finite and every answer wrong."""
    changed = bytearray(data)
    for sign_byte in range(25_603, 54_576, 4):
        changed[sign_byte] ^= 0x80
    return bytes(changed)
