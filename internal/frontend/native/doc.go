// Package native serves muster's own gRPC API from a backend: the streams that
// the Go client uses, and the unary services for every other caller.
package native
