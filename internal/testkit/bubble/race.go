//go:build race

package bubble

func init() { underRaceDetector = true }
