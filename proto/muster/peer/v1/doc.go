// Package peerpb is generated from proto/muster/peer: what members send each other.
package peerpb
