"""A phone over adb."""
