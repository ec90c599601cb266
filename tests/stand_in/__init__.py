"""A stand-in phone: real adbd, mksh and toybox in namespaces, answering from a phone's dumps.

Arm programs run on it under qemu-user.

execubench sees an x86 kernel under an Arm system, and labels whatever it measures there as a stand-in's.
"""
