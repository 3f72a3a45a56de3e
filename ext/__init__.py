"""What plugs into Jupyter: the magic and the dashboard's assets. Installed as `recviz._ext`."""
