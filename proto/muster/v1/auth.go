package musterv1

// OnKeys reports whether the permission is to read or write a range of keys.
func (x *Permission) OnKeys() bool {
	return x.GetKind() >= Permission_KIND_READ && x.GetKind() <= Permission_KIND_READWRITE
}
