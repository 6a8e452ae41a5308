"""What the store needs of the kernel: files, pages, leases, cgroups and permissions."""
