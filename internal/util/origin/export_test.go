package origin

// Lookups lets the tests, which import a package that imports this one, try each way.
var Lookups = lookups

// Forget undoes the self-test.
func Forget() { cachedLookup.Store(nil) }
