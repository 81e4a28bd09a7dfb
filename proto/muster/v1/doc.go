// Package musterv1 holds the messages of muster's native API, for package client
// and for the gRPC stubs in package musterrpc. Start at [Request], which is
// anything that can be asked, and at [Error]. The .proto files beside this one
// are easier to read than the code that is generated from them.
//
// The methods whose names end in VT or VTStrict are muster's own fast path, and
// are not promised: use google.golang.org/protobuf/proto.
package musterv1
