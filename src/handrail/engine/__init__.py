"""The one loop, the transfer gate and the tool broker. Start reading at loop.py, then gate.py."""
