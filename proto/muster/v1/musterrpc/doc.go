// Package musterrpc holds the gRPC stubs of muster's native API. Start at
// [StoreServiceClient]. A stub talks to one member and retries nothing, so most
// Go programs are better served by package client.
package musterrpc
