// Package clustertest tests muster as its users meet it: real processes, real
// clients and real disks, under the faults of internal/tools/testbed.
//
// Plain "go test" runs the core tests, and MUSTER_TEST_INTEGRATION=1 adds the others.
// MUSTER_TEST_PYTHON names a Python with torch, which "make test" installs.
package clustertest
