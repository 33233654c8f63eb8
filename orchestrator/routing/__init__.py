"""Pure rules: the routes file, snapshots, selection and failover. No I/O."""
