package origin

// Lookups lets the tests, which import a package that imports this one, try each way.
var Lookups = lookups
