// Package eggrollpb is generated from proto/eggroll: the messages and services
// that Eggroll's client speaks.
package eggrollpb
