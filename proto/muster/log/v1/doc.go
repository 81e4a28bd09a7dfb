// Package logpb is generated from proto/muster/log: what a member stores in its
// log and its snapshots.
package logpb
