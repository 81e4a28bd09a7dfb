// Package clustertest tests muster as its users meet it: real processes, real
// clients and real disks, under the faults of internal/tools/testbed.
//
// Plain "go test" runs the quick tests. MUSTER_TEST_LONG=1 adds the long ones,
// and MUSTER_TEST_PYTHON names a Python with torch; "make test" sets both.
package clustertest
