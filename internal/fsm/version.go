package fsm

// MaxVersion is the highest cluster version that this build supports.
const MaxVersion = 2
