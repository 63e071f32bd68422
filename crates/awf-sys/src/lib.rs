//! Kernel interfaces: the launcher, namespaces, mounts and cgroups.
