"""What the blobs of XNNPACK and QNN say of their memory."""
