// Package iofunc adapts functions to the interfaces of package io.
package iofunc

// Writer is a function that acts as an io.Writer.
type Writer func([]byte) (int, error)

func (w Writer) Write(data []byte) (int, error) { return w(data) }
