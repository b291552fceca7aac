"""Tools that help a person write the next policy. Nothing here enforces one."""
