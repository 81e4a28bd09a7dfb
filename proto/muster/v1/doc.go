// Package musterv1 holds the messages of muster's native API. The gRPC stubs
// are in the musterrpc package below it.
package musterv1
