"""The test package and the test spec."""
