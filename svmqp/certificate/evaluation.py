from svmqp.certificate.reading_check import misreadings as misreadings
