// Package recipepb is generated from proto/etcd: etcd's lock and election
// services, whose own stubs come only with etcd's server.
package recipepb
