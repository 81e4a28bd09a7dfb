// Package simulation tests whole clusters in virtual time, on package simcluster.
//
// TestSchedules draws overlapping faults from seeds, and judges what the workloads of muster chaos saw:
//
//	go test ./cluster-test/simulation -run TestSchedules -v -seed 1 -duration 1m
//
// A seed fixes the cluster and its faults, but not the order of goroutines or the latency of each message.
// So a failure may take many runs to come again, and its log is kept.
package simulation
