"""The tiny LLM with a fault put in."""


def with_other_weights(data):
    """Turn the signs of a stretch of the weights, which leaves every logit finite and every answer wrong."""
    changed = bytearray(data)
    for sign_byte in range(25_603, 54_576, 4):
        changed[sign_byte] ^= 0x80
    return bytes(changed)


def that_does_not_load(data):
    """Zero most of the second half, which leaves a file that can be inspected and that the runtime refuses."""
    return data[:74_334] + bytes(146_668 - 74_334) + data[146_668:]
